"""A module for each operator, with its record and its plain functions."""
