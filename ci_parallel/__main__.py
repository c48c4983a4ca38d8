from ci_parallel.cli import main

main(prog_name="ci-parallel")
