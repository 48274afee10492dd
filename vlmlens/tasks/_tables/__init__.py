"""Reading a table: its file, its benchmark's layout, its columns, and then each row's cells."""
