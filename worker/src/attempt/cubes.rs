//! What is particular to a cube: the check of its solver's answer, and splitting it again.

use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use gleaner_transport::{blocking, client};
use gleaner_workunits::answer::{Answer, Witness};
use gleaner_workunits::lifecycle::Ending;
use gleaner_workunits::split::Branching;
use gleaner_workunits::split::cubes::CUBE;
use gleaner_workunits::{Invalid, cnf};

use super::Attempt;
use super::folder::{CopyError, obstacle};
use crate::keeper::{Exit, Termination};

impl Attempt<'_> {
    /// The program may have changed its own copy, so this reads the worker's.
    async fn with_formula<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Path) -> Result<T, Invalid> + Send + 'static,
    ) -> Result<T, Ending> {
        let &blob = self.spec.split.formula().ok_or(Ending::Returned)?;
        let reading = async {
            let formula = self.worker.cache.formula(&self.worker.link, blob).await?;
            let value = blocking(move || Ok(read(&formula.formula_file())?)).await?;
            Ok::<_, client::Error>(value)
        };
        reading.await.map_err(|error| obstacle("the formula", &error))
    }

    /// For a program that has succeeded. The error is how the attempt ends instead.
    pub(super) async fn check_answer(
        &self,
        termination: &Termination,
    ) -> Result<Option<Witness>, Ending> {
        let (Some(_), Exit::Code(code)) = (self.spec.split.formula(), termination.exit) else {
            return Ok(None);
        };
        let answer = match self.has_more_stdout(termination) {
            true => {
                let file = self.folder.stdout_file();
                blocking(move || Answer::read(BufReader::new(File::open(file)?))).await
            }
            false => Answer::read(&termination.streams.stdout.after(0)[..]),
        };
        let answer = answer.map_err(CopyError::Node)?;
        let judged = match answer.has_a_model() {
            true => self.with_formula(move |it| Ok(answer.judge(code, answer.flaw(it)?))).await?,
            false => answer.judge(code, None),
        };
        judged.map_err(|error| Ending::Failed { reason: error.0 })
    }

    /// A node that is wanted back does not wait for the choice. The next attempt makes it at once.
    pub(super) async fn split(&self) -> Ending {
        let cube = cnf::literals(self.lease.params.get(CUBE).map_or("", String::as_str));
        let chosen = tokio::select! {
            chosen = self.with_formula(move |formula| Branching::choose(formula, &cube)) => chosen,
            _ = self.worker.shutdown.begun() => Err(Ending::Yielded),
        };
        chosen.map_or_else(|ending| ending, |branching| Ending::Split { branching })
    }
}
