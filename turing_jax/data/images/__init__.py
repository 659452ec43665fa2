"""From one picture's file to a model's pixels."""
