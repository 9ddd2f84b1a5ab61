"""One file for each public function: open the data, call the packages below, write, and return a result."""
