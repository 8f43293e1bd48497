//! What a produce needs of the budgets of its front end.

/// The memory that one request holds. The front end gives it back once it has answered.
///
/// *Oversize* is the right to the process's one buffer that is too large for any shard's budget.
pub trait RequestMemory {
    /// What the request may inflate without the oversize buffer.
    fn inflated_bytes(&self) -> usize;

    /// Counts bytes that the request has grown by. It does not wait.
    fn charge(&self, bytes: usize);

    fn holds_oversize(&self) -> bool;

    /// Waits for the oversize buffer, unless the request has it. Dropping the result ends the loan.
    async fn borrow_oversize(&self) -> impl Sized;

    /// Waits for the oversize buffer, unless the request has it, and keeps it with the request.
    async fn keep_oversize(&self);

    /// Takes over all that the request holds, for a write that outlives the answer.
    fn detach(&self) -> Box<dyn std::any::Any>;
}
