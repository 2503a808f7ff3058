"""File readers, and the records that they yield."""
