"""Delta tables, the runs that wrote them, and the SQL views over them."""
