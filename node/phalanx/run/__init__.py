"""What all sites agree on: the run file, its graph and weights, and the plug-ins that it names."""
