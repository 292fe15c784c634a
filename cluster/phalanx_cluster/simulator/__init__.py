"""`phalanx simulate`: a whole run in one deterministic process, with the learners, rules and codec of real nodes."""
