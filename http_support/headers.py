"""HTTP headers of a channel, which splits traffic between submissions."""

# Request header: the name by which the client called the model, which the predictor then accepts as its own.
CHANNEL_HEADER = "X-Slipway-Channel"
# On a response, the submission that answered. On a request, the submission that must answer.
SUBMISSION_HEADER = "X-Slipway-Submission"
# Request header: identifies a user, who then stays with one submission.
USER_HEADER = "X-Slipway-User"
# Request header: marks Slipway's own requests, which the router counts apart from real ones.
SYNTHETIC_HEADER = "X-Slipway-Synthetic"
# Response header: the id by which a client rates the reply, in a channel with an arena.
REPLY_ID_HEADER = "X-Slipway-Reply-Id"
# Response header: identifies the version of the channel's routing table that routed the request.
TABLE_HEADER = "X-Slipway-Table"
