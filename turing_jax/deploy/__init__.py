"""A saved model in use: predicting, here or on Ray, and calibrating."""
