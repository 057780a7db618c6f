"""The headers of a channel. The local proxy needs them, and none of the models' slow imports."""

# A channel sets it on each request, which makes a predictor answer to that name too.
CHANNEL_HEADER = "X-Slipway-Channel"
# With it, on a cluster, the members' ids with commas between, so that the predictor can say which of them it is.
MEMBERS_HEADER = "X-Slipway-Members"
# On a response, who answered. On a request, who is to.
SUBMISSION_HEADER = "X-Slipway-Submission"
# On a response: which of the channel's tables sent it its way.
TABLE_HEADER = "X-Slipway-Table"
