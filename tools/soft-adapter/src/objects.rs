//! The objects that the program holds pointers to, and which of them are in use by others.

use std::any::Any;
use std::collections::{HashMap, VecDeque};
use std::marker::PhantomData;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use btl_verbs_soft_core::fabric::Card;
use btl_verbs_soft_core::shared::Kind;
use parking_lot::Mutex;

use crate::adapter::Adapter;
use crate::boundary::{Result, require};

/// So many destroyed objects keep their address, so that a second destroy cannot hit a new one.
const QUARANTINE: usize = 1024;

/// An implementor is `repr(C)`, and holds the structure that C knows.
pub trait Object: Any + Send + Sync {
    const KIND: Kind;
    /// What lies before that structure.
    const HIDDEN_BYTES: usize = 0;
}

/// A pointer from the program, which is trusted only once it has been found among the objects.
#[repr(transparent)]
pub struct Handle<T>(usize, PhantomData<fn() -> T>);

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<T> {}

impl<T: Object> Handle<T> {
    pub fn at(address: usize) -> Self {
        Self(address, PhantomData)
    }

    pub fn of<C>(pointer: *const C) -> Self {
        Self::at(pointer as usize)
    }

    fn object_address(self) -> usize {
        self.0.wrapping_sub(T::HIDDEN_BYTES)
    }

    pub fn find(self) -> Option<Arc<T>> {
        let object = Adapter::if_started()?.objects.0.lock().live.get(&self.object_address())?.object.clone();
        object.downcast().ok()
    }

    /// Like [`Self::find`], but a pointer that is not found is the program's fault.
    pub fn get(self) -> Result<Arc<T>> {
        let Some(object) = self.find() else {
            let (kind, address) = (T::KIND.name(), self.0);
            Adapter::get()?
                .misuse(format_args!("{address:#x} is not a live {kind}; was it destroyed already?"));
            return Err(libc::EINVAL);
        };
        Ok(object)
    }

    pub fn get_unless_null(self) -> Result<Option<Arc<T>>> {
        (self.0 != 0).then(|| self.get()).transpose()
    }

    /// Takes the object from the program, unless another one uses it.
    pub fn remove(self) -> Result<Arc<T>> {
        let (adapter, object) = (Adapter::get()?, self.get()?);
        let mut table = adapter.objects.0.lock();
        if table.live.get(&self.object_address()).is_some_and(|record| record.users > 0) {
            let user = table.live.values().find(|record| record.parents.contains(&self.object_address()));
            let (kind, user) = (T::KIND.name(), user.map_or("object", |record| record.kind.name()));
            adapter.misuse(format_args!("an {kind} cannot be destroyed while an {user} uses it"));
            return Err(libc::EBUSY);
        }
        let record = table.live.remove(&self.object_address()).ok_or(libc::EINVAL)?;
        table.adjust_users(&record.parents, -1);
        *table.per_card.entry((T::KIND, record.card)).or_default() -= 1;
        if table.quarantine.len() == QUARANTINE {
            table.quarantine.pop_front();
        }
        table.quarantine.push_back(Arc::downgrade(&record.object));
        adapter.process.live[T::KIND as usize].fetch_sub(1, Relaxed);
        Ok(object)
    }
}

pub fn address_of<T>(object: &Arc<T>) -> usize {
    Arc::as_ptr(object) as usize
}

struct Record {
    object: Arc<dyn Any + Send + Sync>,
    kind: Kind,
    card: Option<usize>,
    parents: Vec<usize>,
    users: isize,
}

#[derive(Default)]
struct Table {
    live: HashMap<usize, Record>,
    per_card: HashMap<(Kind, Option<usize>), u32>,
    quarantine: VecDeque<Weak<dyn Any + Send + Sync>>,
}

impl Table {
    fn adjust_users(&mut self, parents: &[usize], change: isize) {
        for parent in parents {
            if let Some(record) = self.live.get_mut(parent) {
                record.users += change;
            }
        }
    }
}

#[derive(Default)]
pub struct Objects(Mutex<Table>);

fn limit(kind: Kind, card: &Card) -> u32 {
    match kind {
        Kind::Pd => card.limits.max_pd,
        Kind::Mr => card.limits.max_mr,
        Kind::Cq => card.limits.max_cq,
        Kind::Srq => card.limits.max_srq,
        Kind::Qp => card.limits.max_qp,
        _ => u32::MAX,
    }
}

impl Adapter {
    /// `build` is given the object's address. `parents` are the addresses of the objects that it uses.
    pub fn create<T: Object>(
        &self,
        card: Option<&Card>,
        parents: impl IntoIterator<Item = usize>,
        build: impl FnOnce(usize) -> Result<T>,
    ) -> Result<Arc<T>> {
        if let Some(card) = card {
            let existing = self.objects.0.lock().per_card.get(&(T::KIND, Some(card.index))).copied();
            require(existing.unwrap_or(0) < limit(T::KIND, card), libc::ENOMEM)?;
        }
        let mut place = Arc::<T>::new_uninit();
        let address = address_of(&place);
        Arc::get_mut(&mut place).expect("a new Arc is unique").write(build(address)?);
        // SAFETY: it has just been written.
        let object = unsafe { place.assume_init() };

        let (card, parents) = (card.map(|card| card.index), Vec::from_iter(parents));
        let mut table = self.objects.0.lock();
        table.adjust_users(&parents, 1);
        *table.per_card.entry((T::KIND, card)).or_default() += 1;
        table.live.insert(address, Record { object: object.clone(), kind: T::KIND, card, parents, users: 0 });
        self.process.live[T::KIND as usize].fetch_add(1, Relaxed);
        Ok(object)
    }

    /// Marks a new object as librdmacm's own: it is no leak, and the program may not destroy it.
    pub fn keep_for_ever<T: Object>(&self, object: Arc<T>) -> Arc<T> {
        self.objects.0.lock().adjust_users(&[address_of(&object)], 1);
        self.process.live[T::KIND as usize].fetch_sub(1, Relaxed);
        object
    }

    pub fn replace_parent(&self, object: usize, parent: usize) {
        let mut table = self.objects.0.lock();
        let Some(record) = table.live.get_mut(&object) else { return };
        let old = std::mem::replace(&mut record.parents, vec![parent]);
        table.adjust_users(&old, -1);
        table.adjust_users(&[parent], 1);
    }

    pub fn all<T: Object>(&self) -> Vec<Arc<T>> {
        let table = self.objects.0.lock();
        let of_kind = table.live.values().filter(|record| record.kind == T::KIND);
        of_kind.filter_map(|record| record.object.clone().downcast().ok()).collect()
    }
}
