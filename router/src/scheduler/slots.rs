//! Who sits in which slot.

use lockstep_common::ids::Slot;

use crate::handle::RequestId;

pub struct Slots {
    /// Each seat's generation and occupant.
    seats: Vec<(u32, Option<RequestId>)>,
    vacant: Vec<u32>,
}

impl Slots {
    /// One attention group's share of `count` slots.
    pub fn new(count: usize, group: usize, groups: usize) -> Self {
        let own =
            (0..count as u32).filter(|&index| Slot { index, generation: 0 }.group(groups) == group);
        Self { seats: vec![(0, None); count], vacant: own.rev().collect() }
    }

    pub fn has_vacancy(&self) -> bool {
        !self.vacant.is_empty()
    }

    pub fn take(&mut self, occupant: RequestId) -> Slot {
        let index = self.vacant.pop().expect("the caller checked for a vacancy");
        let seat = &mut self.seats[index as usize];
        *seat = (seat.0.wrapping_add(1), Some(occupant));
        Slot { index, generation: seat.0 }
    }

    pub fn vacate(&mut self, slot: Slot) {
        self.seats[slot.index as usize].1 = None;
        self.vacant.push(slot.index);
    }

    /// None if the request that `slot` was made for has left.
    pub fn occupant(&self, slot: Slot) -> Option<RequestId> {
        let &(generation, occupant) = self.seats.get(slot.index as usize)?;
        occupant.filter(|_| generation == slot.generation)
    }
}
