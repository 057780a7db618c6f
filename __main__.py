"""The program that `pulumi up` runs. examples/program shows how to use its components in a program of your own."""

from components.program import run

run()
