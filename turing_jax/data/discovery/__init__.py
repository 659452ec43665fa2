"""From a folder or a table to a listing of its pictures, before any is decoded."""
