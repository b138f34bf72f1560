"""The network model, and its readers for tables, MATPOWER and pandapower."""
