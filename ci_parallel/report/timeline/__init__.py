"""When each job waited and ran: as data, as text and as an HTML page."""
