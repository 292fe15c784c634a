"""What a node keeps on disk: checkpoints, results, the privacy ledger, telemetry and the folder's lock."""
