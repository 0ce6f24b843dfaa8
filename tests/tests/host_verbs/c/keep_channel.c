/* Preloaded into rping, this leaves the event channel for the process's exit to close. */
void rdma_destroy_event_channel(void *channel)
{
	(void)channel;
}
