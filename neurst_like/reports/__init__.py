"""What people look at: report.html, and TensorBoard's event files. Imports no TensorFlow."""
