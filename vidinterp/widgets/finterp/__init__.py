"""The dashboards of scans."""
