"""The soft-float's own functions, proved against SMT-LIB's IEEE-754 for all inputs."""
