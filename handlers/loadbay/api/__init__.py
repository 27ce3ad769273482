"""What both frontends share: the routes, their answers, the report and the page."""
