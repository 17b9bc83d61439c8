from neurowave.cli import main

main()
