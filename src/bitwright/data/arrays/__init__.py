"""Arrays and tables of numbers as samples."""
