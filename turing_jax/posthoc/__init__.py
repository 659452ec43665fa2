"""What is fitted or computed after training. Arrays in, arrays out."""
