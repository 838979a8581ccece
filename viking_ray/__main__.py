"""`python -m viking_ray`, by which clients start the command whatever their PATH."""

from viking_ray.cli import main

main(prog_name="viking-ray")
