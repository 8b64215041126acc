"""Results in other forms: files, and the objects of other libraries."""
