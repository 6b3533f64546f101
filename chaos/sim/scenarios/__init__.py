"""One scenario to a module. Adding a file here is all that it takes to have it run."""
