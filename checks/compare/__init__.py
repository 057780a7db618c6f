"""Evidence for choosing between submissions: the same conversations to each, one judge, and honest intervals."""
