"""The APU and MGW dashboards."""
