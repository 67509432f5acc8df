"""What each scheduler and launcher tells the processes that it starts."""
