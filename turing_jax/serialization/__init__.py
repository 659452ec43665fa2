"""What is stored, in terms that do not depend on the code's names."""
