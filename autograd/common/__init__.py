"""What every family of ops is built from: the `Operator` base class, argument checks and generated ops."""
