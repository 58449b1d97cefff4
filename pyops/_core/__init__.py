"""What all operators and all frameworks share: records, options, plans and calls."""
