"""`phalanx reproduce`: the experiments of the two papers, in the simulator."""
