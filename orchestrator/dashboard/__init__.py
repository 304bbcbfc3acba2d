"""`orch dashboard`: a read-only web page over run folders."""
