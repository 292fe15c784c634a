"""What a site's commands do. `phalanx.cli` imports each only when it is called."""
