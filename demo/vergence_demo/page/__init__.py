"""The page: a folder for each tab, with its Python and its scripts side by side.

What a visitor wrote is stored in their browser (browser/store.js). The server holds only their files (files.py) and
their work under way (jobs.py), and each page polls it for news (news.py). No request depends on an earlier one's
connection, so a reload, a dropped connection and a restart need no handling of their own.
"""
