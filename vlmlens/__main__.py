"""`python -m vlmlens`, as torchrun and `accelerate launch` start it."""

from vlmlens.cli import main

main()
