from phalanx_cluster.cli import main

main()
