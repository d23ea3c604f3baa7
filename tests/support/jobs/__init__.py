"""Files that tests run or import in processes of their own."""
