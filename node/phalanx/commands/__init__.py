"""What a site's commands do. `phalanx.commands.cli` imports each only when it is called."""
