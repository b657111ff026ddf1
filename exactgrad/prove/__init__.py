"""Evidence that the fast backends give the reference's bits. docs/proofs.md has the methods."""
