"""The service: proxy, discovery, scraping, metrics, admin pages and the command line."""
