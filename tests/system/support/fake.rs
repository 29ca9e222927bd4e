//! A worker that runs nothing, and says what a test wants it to.

use gleaner_protocol::Token;
use gleaner_protocol::work::{End, Event, Lease, LeaseRequest, Offer, Report, Sender, TimeOffer};
use gleaner_transport::client::{Client, Error};
use gleaner_workunits::lifecycle::Ending;
use gleaner_workunits::output::Streams;
use gleaner_workunits::{AttemptId, JobId, Resources, Span, StoredFile, WorkerId};

use super::{Grid, Run};

pub struct FakeWorker {
    pub client: Client,
    pub sender: Sender,
    pub sequence: u32,
    pub fence: Option<Span>,
}

impl FakeWorker {
    pub async fn new(grid: &Grid, cluster: &str) -> Self {
        Self::at(&grid.url(), &grid.gleaner(&format!("cluster add {cluster}")).text()).await
    }

    pub async fn at(url: &str, token: &str) -> Self {
        let client = Client::new(url.parse().unwrap(), Token::new(token).unwrap()).unwrap();
        let installation = client.identity().await.unwrap().installation;
        let sender = Sender {
            installation,
            worker: WorkerId::random(),
            node: "n1".into(),
            placeholder: None,
        };
        Self { client, sender, sequence: 1, fence: None }
    }

    async fn ask(&self, cores: u32, time: Option<TimeOffer>, wait: Span) -> Vec<(JobId, Lease)> {
        let free = Resources { cores, ..Resources::default() };
        let offer = Offer { capacity: free, free, time, fence: self.fence, ..Offer::default() };
        let (sender, sequence) = (self.sender.clone(), self.sequence);
        let request = LeaseRequest { sender, sequence, holding: Vec::new(), offer, wait };
        let batches = self.client.lease(&request).await.unwrap().batches.into_iter();
        batches.flat_map(|batch| batch.leases.into_iter().map(move |it| (batch.job, it))).collect()
    }

    /// The same request each time.
    pub async fn lease(&self) -> Vec<Lease> {
        self.ask(1, None, Span::ZERO).await.into_iter().map(|(_, lease)| lease).collect()
    }

    pub async fn next_leases(
        &mut self,
        cores: u32,
        time: Option<TimeOffer>,
    ) -> Vec<(JobId, Lease)> {
        self.sequence += 1;
        self.ask(cores, time, Span::ZERO).await
    }

    /// One long poll.
    pub async fn await_lease(&mut self) -> Option<Lease> {
        self.sequence += 1;
        self.ask(1, None, Span::from_secs(20)).await.pop().map(|(_, lease)| lease)
    }

    pub fn ended(lease: &Lease, ending: Ending, time: Span) -> Event {
        Self::end_of(lease.attempt, ending, time)
    }

    pub fn end_of(attempt: AttemptId, ending: Ending, time: Span) -> Event {
        let end = End { exit_code: Some(0), ..End::new(ending, time) };
        Event { end: Some(end), ..Event::started(attempt) }
    }

    pub async fn report(&self, events: Vec<Event>) -> Result<(), Error> {
        let (sender, (holding, farewell, peeks)) = (self.sender.clone(), Default::default());
        let report = Report { sender, events, holding, farewell, peeks };
        self.client.report(&report).await.map(drop)
    }

    pub async fn finish(
        &self,
        lease: &Lease,
        stdout: &str,
        outputs: &[StoredFile],
    ) -> Result<(), Error> {
        let mut streams = Streams::default();
        streams.stdout.head = stdout.into();
        let ended = Self::ended(lease, Ending::Finished { outputs: outputs.to_vec() }, Span::ZERO);
        self.report(vec![Event { streams: Some(streams), ..ended }]).await
    }
}
