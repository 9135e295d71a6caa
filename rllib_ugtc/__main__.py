from rllib_ugtc.cli import main

main()
