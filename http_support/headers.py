"""HTTP headers of a channel, which splits traffic between submissions. The proxy imports them without pydantic."""

# Request header: the channel's name, which the predictor then accepts as a model name.
CHANNEL_HEADER = "X-Slipway-Channel"
# Request header, on a cluster: the ids of the channel's submissions, with commas. A predictor looks for its own there.
MEMBERS_HEADER = "X-Slipway-Members"
# On a response, the submission that answered. On a request, the submission that must answer.
SUBMISSION_HEADER = "X-Slipway-Submission"
# Response header: identifies the version of the channel's routing table that routed the request.
TABLE_HEADER = "X-Slipway-Table"
