"""Work on finished results: ranking models, formatting tables and loading saved fits."""
