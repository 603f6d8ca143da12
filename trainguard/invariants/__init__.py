"""The checked computations. Each raises TrainGuardError where the plain one would divide by zero."""
