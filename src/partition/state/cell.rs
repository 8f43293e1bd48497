//! The fold's state, as the parts that change it share it. The others see it through the reader.

use std::cell::{Cell, Ref, RefCell, RefMut};
use std::rc::Rc;

use super::State;
use crate::model::LogIndex;

#[derive(Clone)]
pub struct StateCell(Rc<(RefCell<State>, Cell<LogIndex>)>);

impl StateCell {
    pub fn new(state: State) -> Self {
        let done = Cell::new(state.applied.index);
        Self(Rc::new((RefCell::new(state), done)))
    }

    #[inline]
    pub fn borrow(&self) -> Ref<'_, State> {
        self.0.0.borrow()
    }

    #[inline]
    pub fn borrow_mut(&self) -> RefMut<'_, State> {
        self.0.0.borrow_mut()
    }

    /// The last entry that may be acknowledged.
    pub fn done(&self) -> LogIndex {
        self.0.1.get()
    }

    /// Ends the work on the entry that was applied last.
    pub fn finish_entry(&self) {
        let index = self.borrow().applied.index;
        assert_eq!(
            self.0.1.replace(index).next(),
            index,
            "entries are done in order"
        );
    }
}
