"""What people look at after a job: the queue, changed verdicts and the audit."""
