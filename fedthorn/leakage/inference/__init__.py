"""What a site's updates over a whole run tell about people whom the server can already name."""
