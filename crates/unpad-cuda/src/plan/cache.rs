//! The plans of the programs that have run lately.

use std::sync::{Arc, Mutex};

use unpad_model::lower::Serves;
use unpad_model::program::{description, from_description, lowered};
use unpad_model::{Program, Result};

use super::{Plan, Types};
use crate::driver::lock;

/// The programs that are remembered. One that is forgotten is planned again, but its kernels stay compiled.
const REMEMBERED: usize = 256;

/// Which of a program's passes to run.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Purpose {
    Run,
    Record,
    /// For these gradients, and those of the states.
    Derivative(Vec<Serves>),
}

/// The plans of one program.
#[derive(Debug)]
pub(crate) struct Plans {
    /// As it was asked for, so that it is recognised by its address.
    pub program: Program,
    /// The same, without the CPU's hand-written bodies.
    plain: Program,
    known: Mutex<Vec<(Purpose, Types, Arc<Plan>)>>,
}

impl Plans {
    pub fn of(program: &Program) -> Result<Arc<Self>> {
        /// The latest last.
        static RECENT: Mutex<Vec<Arc<Plans>>> = Mutex::new(Vec::new());
        let mut recent = lock(&RECENT);
        let plans = match recent.iter().rposition(|plans| plans.program == *program) {
            Some(index) => recent.remove(index),
            None => {
                let plain = from_description(description(program).clone())?;
                Arc::new(Self { program: program.clone(), plain, known: Mutex::default() })
            }
        };
        if recent.len() == REMEMBERED {
            recent.remove(0);
        }
        recent.push(plans.clone());
        Ok(plans)
    }

    /// The numbers in one token's row of the tape.
    pub fn tape_width(&self) -> usize {
        lowered(&self.plain).tape
    }

    pub fn get(&self, purpose: Purpose, types: impl Into<Types>) -> Result<Arc<Plan>> {
        let (mut known, types) = (lock(&self.known), types.into());
        if let Some((.., plan)) = known.iter().find(|known| known.0 == purpose && known.1 == types) {
            return Ok(plan.clone());
        }
        let passes = lowered(&self.plain);
        let (pass, wanted) = match &purpose {
            Purpose::Run => (&passes.run, None),
            Purpose::Record => (&passes.record, None),
            Purpose::Derivative(wanted) => (&passes.derivative, Some(wanted)),
        };
        let is_wanted = |serves| wanted.is_none_or(|wanted| wanted.contains(&serves));
        let plan = Arc::new(Plan::new(pass, types, &is_wanted)?);
        known.push((purpose, types, plan.clone()));
        Ok(plan)
    }
}
